"""A round of training and what it stores. Imports neither torch nor Flower."""
