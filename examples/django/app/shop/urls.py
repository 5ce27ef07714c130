"""The shop's pages."""

from django.conf import settings
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from .jobs import ship
from .models import Order


def summary(_: HttpRequest) -> HttpResponse:
    orders = Order.objects.count()
    shipped = Order.objects.filter(is_shipped=True).count()
    return JsonResponse({"release": settings.RELEASE, "orders": orders, "shipped": shipped})


@require_POST
def place_order(_: HttpRequest) -> HttpResponse:
    order = Order.objects.create()
    ship.delay(order.id)
    return JsonResponse({"order": order.id}, status=201)


def health(_: HttpRequest) -> HttpResponse:
    return HttpResponse("ok")


urlpatterns = [path("", summary), path("orders", place_order), path("health", health)]
