"""This package holds Rolemesh's own tool loop, which model roles and `ctx.ask` use."""
