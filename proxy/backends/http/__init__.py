"""Apps that speak HTTP/1.1. Nothing is decoded, followed or sent twice."""
