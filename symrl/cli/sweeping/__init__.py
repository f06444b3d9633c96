"""The parts of `symrl sweep`. Only `trial` and `tuning` import Ray."""
