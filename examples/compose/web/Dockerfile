ARG BUSYBOX=busybox:1.37
FROM $BUSYBOX
COPY index.cgi /site/cgi-bin/
CMD ["httpd", "-f", "-v", "-p", "8000", "-h", "/site"]
