"""`dsa-backend compare`: our results and speed beside a baseline's. See docs/compare.md."""
