"""Who is calling, and what they may do. `gate.py` puts it in front of every route."""
