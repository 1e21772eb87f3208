"""Deal or No Deal (Lewis et al. 2017): its partner, its selection head, and playing it by hand."""
