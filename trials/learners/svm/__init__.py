"""Support vector machines (Cortes and Vapnik 1995)."""
