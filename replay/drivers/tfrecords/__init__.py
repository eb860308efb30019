"""TF-Agents' record files: a TFRecord of rows, and a `.spec` file that describes them."""
