"""What lies between a grouped-query layer's projections and its selection and attention."""
