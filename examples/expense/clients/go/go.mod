module example/approve

go 1.27
