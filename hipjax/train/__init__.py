"""The one training driver, and the phases that suit any model."""
