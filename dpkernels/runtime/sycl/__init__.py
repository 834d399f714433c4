"""The SYCL backend. Importing any module here loads dpctl."""
