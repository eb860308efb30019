"""The TensorFlow side. Importing it does not import TensorFlow; using it does."""
