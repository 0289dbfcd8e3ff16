"""`baton doctor`: whether this machine can serve. See docs/guides/troubleshoot.md."""
