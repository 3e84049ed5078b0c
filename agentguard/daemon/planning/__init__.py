"""From a `Request` to a `Launch`. Nothing is made here."""
