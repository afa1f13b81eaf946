"""Speed measurements, and the stock PyTorch trainer that they compare with."""
