"""The model of a speaking mouth that `lipspline.data.render` draws."""
