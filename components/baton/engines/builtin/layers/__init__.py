"""The layers that models are composed of, each with its backends."""
