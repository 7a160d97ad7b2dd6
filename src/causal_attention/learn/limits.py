"""Bounds on a learner's code, and on the search for mistakes. The docs state each of them."""

TIME_LIMIT = 5  # seconds for one case: ample for a slow interpreter to start
MAX_TIME_LIMIT = 3600
MAX_IMPORT_TIME = 120  # seconds for one import statement of a solution
MAX_PRINTED = 2**20  # bytes or characters for one case

MAX_DIAGNOSED_WEIGHTS = 2**22  # each mistake is computed densely
MAX_PAIRED_PRODUCTS = 2**16  # weights times dim: there are some twenty times as many pairs
