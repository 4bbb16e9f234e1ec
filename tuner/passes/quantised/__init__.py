"""Rules that keep quantised data narrow. They are no knobs, since a result's last step may depend on them."""
