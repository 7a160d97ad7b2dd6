"""The steps for a terminal, as documents and as a picture."""
