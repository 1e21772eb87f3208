"""ADEM: a reward fitted to ratings of replies (Lowe et al. 2017)."""
