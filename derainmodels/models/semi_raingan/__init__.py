"""Semi-RainGAN's generator and its three networks."""
