"""Reading, downloading, regridding and writing weather files."""
