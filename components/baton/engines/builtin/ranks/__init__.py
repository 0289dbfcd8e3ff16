"""One engine on several devices. Rank 0 schedules and samples. See docs/architecture.md."""
