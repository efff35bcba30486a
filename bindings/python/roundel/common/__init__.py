"""The exceptions and elastic base classes that all frameworks share."""
