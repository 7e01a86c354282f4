# ruff: noqa: F401
"""What the forkserver imports once, so that no child of a test has to."""

import gc

import pytest  # a child imports the test module that has its function

# ADK imports these only when an agent first runs.
from google.adk.flows.llm_flows import auto_flow
from google.adk.models import google_llm
from google.adk.workflow import Workflow

import redis_sessions._cli
import redis_sessions.server

# Or a child's first full collection would walk, and so copy, every page that it shares.
gc.freeze()
