def sharpen(sam, photo, logits, shape): raise NotImplementedError
