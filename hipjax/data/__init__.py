"""From what a user passes to the fixed shapes that the pure functions take, and back."""
