"""Where and how arrays are computed: the platform, precision, compiled calls and loops."""
