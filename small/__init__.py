"""All that the shipped small models add to the papers. It extends their classes from outside."""
