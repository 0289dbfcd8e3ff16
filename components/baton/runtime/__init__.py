"""What workers, frontends and the supervisor share on one host."""
