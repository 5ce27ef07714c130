#!/bin/sh
printf 'Content-Type: text/plain\r\n\r\n'
echo "version 1 on $(hostname): $(wget -qO- "$STORE_URL/note")"
