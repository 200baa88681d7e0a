"""The steps of pricing that several causes share."""
