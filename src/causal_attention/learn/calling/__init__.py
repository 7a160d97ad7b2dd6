"""How a solution wants to be called: the known forms, and the search among them."""
