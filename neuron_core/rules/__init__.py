"""Rules, which approve or reject each step before it runs. There is one module for each rule."""
