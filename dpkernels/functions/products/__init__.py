"""Matrix products: by the vendor's library, and many small ones in one launch."""
