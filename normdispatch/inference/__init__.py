"""The guard of `paddle.inference`: compare a predictor with a plain one, and leave out what makes it wrong."""
