module handler.invalid/handlerhost

go 1.21
