"""What the worker does."""

import os

from celery import Celery
from django.apps import apps
from django.conf import settings

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
app = Celery("shop", broker=settings.REDIS_URL)


@app.task(acks_late=True)
def ship(order: int) -> None:
    apps.get_model("shop", "Order").objects.filter(id=order).update(is_shipped=True)
