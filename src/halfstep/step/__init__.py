"""The one training step, over an engine for each framework. Internal; imports no framework."""
