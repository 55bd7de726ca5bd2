"""The Hierarchical Image Probability model of Spence, Parra and Sajda."""
