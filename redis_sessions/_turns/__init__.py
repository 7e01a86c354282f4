"""Tickets in a session's one queue, and the fence that keeps out a holder who lost the turn."""
