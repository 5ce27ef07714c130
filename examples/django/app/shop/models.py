"""The shop's tables."""

from django.db import models


class Order(models.Model):
    is_shipped = models.BooleanField(default=False)
