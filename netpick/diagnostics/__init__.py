"""The diagnosis codes, and the catalogue that documents them."""
