"""What the gateway tells the world about itself."""
