"""What every long-lived process needs: settings, logs and its mesh file."""
