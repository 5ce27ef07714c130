"""Settings. What differs between environments comes from the manifest's `env`."""

import os

RELEASE = os.environ.get("RELEASE", "")
SECRET_KEY = os.environ.get("SECRET_KEY", "")
REDIS_URL = os.environ.get("REDIS_URL", "")
ALLOWED_HOSTS = os.environ.get("ALLOWED_HOSTS", "").split(",")

# The driver reads PGPORT and PGPASSWORD itself.
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": "127.0.0.1",
        "NAME": "shop",
        "USER": "shop",
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["shop"]
MIDDLEWARE = ["django.middleware.common.CommonMiddleware"]
ROOT_URLCONF = "shop.urls"
TIME_ZONE = "UTC"
USE_TZ = True

# trueup keeps what a program prints.
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
}
