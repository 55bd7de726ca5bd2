"""Feature maps of images, and the densities on them that the recognition tasks use."""
