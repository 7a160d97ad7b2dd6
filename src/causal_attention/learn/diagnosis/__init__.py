"""Why a result is wrong: what chosen inputs show, and which known mistakes would give it."""
