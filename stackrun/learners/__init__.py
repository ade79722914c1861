"""Build, fit and convert one model. Each library has a subpackage, which implements `adapter.Adapter`."""
