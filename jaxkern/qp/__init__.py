"""The dual of every SVM: a box-constrained quadratic programme with one equality."""
