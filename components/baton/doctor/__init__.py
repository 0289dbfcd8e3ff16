"""`baton doctor`: whether this machine can serve. See docs/doctor.md."""
