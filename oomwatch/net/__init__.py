"""HTTP requests, as every part of oomwatch makes them."""
